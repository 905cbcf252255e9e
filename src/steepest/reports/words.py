"""Methods and policies in the field's own words."""

_METHODS = {
    "uniform": "uniform random search",
    "ars": "augmented random search",
    "fd": "finite differences",
    "es": "an evolution strategy",
    "ga": "a genetic algorithm",
    "cma": "the evolution strategy CMA-ES",
    "surrogate": "search with a model of the return",
    "nominal": "a design for a model of the plant",
    "reinforce": "the plain policy gradient",
    "npg": "the natural policy gradient",
    "trpo": "trust-region policy optimisation",
    "ppo": "proximal policy optimisation",
    "dpg": "the off-policy deterministic policy gradient",
    "bptt": "back-propagation through the plant",
}


def method_words(name: str) -> str:
    """With the name that --method takes."""
    return f"{_METHODS[name]} ({name})" if name in _METHODS else name


def policy_words(policy: str) -> str:
    """From the way that an actor prints."""
    shape, _, history = policy.partition(", history ")
    kind, _, detail = shape.partition(" ")
    words = {
        "mlp": f"a neural network ({detail.replace('x', ' × ')} units)",
        "controller": f"the controller {detail}",
        "LQG": "an LQG controller",
    }.get(kind, f"a {kind} {'controller' if kind.isupper() else 'policy'}")
    return words + (f" that sees the last {history} steps" if history else "")
