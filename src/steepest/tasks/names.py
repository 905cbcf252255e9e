"""Names for the columns of flat arrays."""


def element_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]
