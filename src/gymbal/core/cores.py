"""How much of the machine this process may use."""


def usable_cores() -> int:
    """After its affinity and any container's quota."""
    from loky import cpu_count

    return int(cpu_count())
