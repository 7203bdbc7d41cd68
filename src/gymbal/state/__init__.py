"""The state of any object as plain data, without pickle.

>>> class Counter:
...     def __init__(self):
...         self.seen = {"steps": 0}
>>> counter = Counter()
>>> saved = get_state(counter, "counter")
>>> counter.seen["steps"] += 1
>>> write = prepare_state(counter, saved, "counter")  # checks everything, and changes nothing
>>> write()
>>> counter.seen
{'steps': 0}

`graph` describes the encoding. `saving` and its `encoder` make it, `matching` and `restoring` put it back,
and `file` stores it. `Native` is the way to add a class whose state is not in its attributes.
"""

from gymbal.state.native import Encoded, Native
from gymbal.state.ownership import name_parts
from gymbal.state.restoring import decode, encode, prepare_state
from gymbal.state.saving import get_state
from gymbal.state.walk import note_built, reseed

__all__ = [
    "Encoded",
    "Native",
    "decode",
    "encode",
    "get_state",
    "name_parts",
    "note_built",
    "prepare_state",
    "reseed",
]
