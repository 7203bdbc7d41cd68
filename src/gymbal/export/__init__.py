"""A pipeline and a policy as one ONNX graph.

The transforms run on the `symbols` of an array library that only writes down what is done, in a `graph`.
`onnx` joins that to the policy, `verify` runs the result against the pipeline, and `player` plays a file.
"""
