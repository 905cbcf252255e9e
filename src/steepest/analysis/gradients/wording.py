"""A study in words and in a table."""

import math
from collections.abc import Iterator

from steepest.analysis.gradients.result import Measured, Reference, Study
from steepest.analysis.gradients.subject import MEANINGS, NOISY, PLAIN, SMOOTHED
from steepest.core.statistics import Interval
from steepest.reports.tables import Table, listed

FAMILIES = {NOISY: "Noise on actions", SMOOTHED: "Noise on parameters", PLAIN: "One parameter at a time"}
_UNKNOWN = "cannot tell"
_DISAGREEING = 0.9  # The cosine below which two objectives are worth telling apart.
_SURPRISE = 0.1  # By which a measured cosine must beat the one that the variance predicts.


def answer(study: Study) -> Iterator[str]:
    yield _best(study)
    for reference in study.references:
        yield from _about_family(reference, members(study, reference))
    for a, b, cosine in study.agreements():
        if cosine and cosine.high < _DISAGREEING:
            yield f"The gradients of the {a} and of the {b} differ: their cosine is {show_cosine(cosine)}."
    if wild := [each.estimator.name for each in study.estimators if _has_heavy_tails(each, study.batch)]:
        yield (
            f"Rare, very large estimates make up the variance of {_quoted(wild, 'and')}. A typical estimate "
            "points better than the steps to 45° suggest: go by the measured cosine."
        )


def members(study: Study, reference: Reference) -> list[Measured]:
    return [each for each in study.estimators if each.estimator.reference == reference.objective]


def table(study: Study, reference: Reference) -> Table:
    rows = [
        [
            each.estimator.name,
            show_steps(each.steps_needed),
            show_cosine(each.quality.cosine),
            f"{each.quality.noise.value / study.batch:.3g}" if each.estimator.scaled else "no scale",
            each.estimator.objective,
        ]
        for each in members(study, reference)
    ]
    return Table(["estimator", "steps to 45°", "cosine", "variance", "gradient of"], rows)


def terminal_table(study: Study) -> str:
    parts = [f"{title(study)}\n{legend(study)}"]
    for reference in study.references:
        parts.append(f"{FAMILIES[reference.objective]}. {describe(reference)}\n{table(study, reference).to_text()}")
    return "\n\n".join(parts)


def title(study: Study) -> str:
    settings = study.settings
    return f"Gradients on {settings['task']}, at a {settings['start']} policy ({settings['policy']})"


def legend(study: Study) -> str:
    return f"Cosine and variance are of one estimate from {study.batch:,} steps. Brackets hold 95% intervals."


def describe(reference: Reference) -> str:
    what = f"The reference is the gradient of the {reference.objective}"
    if reference.kind == "exact":
        return f"{what}: exact."
    sample, accuracy = reference.sample, reference.accuracy
    source = f"exact gradients at {2 * sample.groups.sum():,.0f} perturbations"
    source = f"{sample.steps.sum():,.0f} independent steps" if reference.kind == "sampled" else source
    worth = f"cosine to the truth {show_cosine(accuracy)}" if accuracy else "it shows no direction"
    return f"{what}, from {source}; {worth}."


def meaning(reference: Reference) -> str:
    return f"The {reference.objective} is {MEANINGS[reference.objective]}."


def show_cosine(cosine: Interval | None) -> str:
    return _UNKNOWN if cosine is None else "{:.2f} [{:.2f}, {:.2f}]".format(*cosine)


def show_steps(steps: Interval | None) -> str:
    if steps is None:
        return _UNKNOWN
    if steps.low == math.inf:
        return "never"
    if not math.isfinite(steps.high):
        return f"over {_rounded(steps.low)}" if steps.low > 0 else _UNKNOWN
    value, low, high = map(_rounded, steps)
    return value if steps.low == steps.high else f"{value} [{low}, {high}]"


def _best(study: Study) -> str:
    """Estimators are separated only when their intervals do not overlap."""
    if all(each.flat for each in study.estimators):
        return "No exploration changed the return, so no estimator has anything to follow at this policy."
    needs = {each.estimator.name: each.steps_needed for each in study.estimators}
    known = {name: steps for name, steps in needs.items() if steps and math.isfinite(steps.high)}
    if not known:
        return "The data cannot tell how many steps any estimator needs. Give the study more steps."
    best, steps = min(known.items(), key=lambda item: item[1].value)
    rivals = [name for name, other in needs.items() if name != best and (not other or other.low <= steps.high)]
    text = (
        f"The cheapest useful direction comes from “{best}”, which gets within 45° of its reference in "
        f"{show_steps(steps)} steps."
    )
    if len(rivals) > 3:
        return f"{text} The data cannot separate it from {len(rivals)} of the others."
    return text + (f" The data cannot separate it from {_quoted(rivals)}." if rivals else "")


def _has_heavy_tails(each: Measured, batch: int) -> bool:
    expected, cosine = each.quality.cosine_after(batch), each.quality.cosine
    return bool(expected is not None and cosine and cosine.low > expected + _SURPRISE)


def _about_family(reference: Reference, family: list[Measured]) -> Iterator[str]:
    name, sentences = FAMILIES[reference.objective], []
    if family and all(each.flat for each in family):
        yield f"{name}: episodes that were compared all had the same return."
        return
    if not reference.accuracy:
        zero = reference.kind == "exact"
        sentences.append("the gradient is zero." if zero else "the gradient is too small beside the noise to be found.")
    unbiased = sorted((each for each in family if each.estimator.unbiased), key=lambda each: each.quality.noise.value)
    if len(unbiased) > 1 and 0 < unbiased[0].quality.noise.high < unbiased[-1].quality.noise.low:
        least, most = unbiased[0], unbiased[-1]
        ratio = most.quality.noise.value / least.quality.noise.value
        sentences.append(
            f"among unbiased estimators, “{most.estimator.name}” has {_rounded(ratio)} times the variance of "
            f"“{least.estimator.name}”."
        )
    if astray := [each.estimator.name for each in family if each.quality.steps and each.quality.steps.low == math.inf]:
        sentences.append(f"bias keeps {_quoted(astray, 'and')} more than 45° off, however many steps are spent.")
    if sentences:
        yield " ".join([f"{name}: {sentences[0]}", *(text[0].upper() + text[1:] for text in sentences[1:])])


def _quoted(names: list[str], conjunction: str = "or") -> str:
    return listed([f"“{name}”" for name in names], conjunction)


def _rounded(number: float) -> str:
    rounded = float(f"{number:.2g}")
    if 1e6 <= rounded < 1e9:
        return f"{rounded / 1e6:g}M"
    return f"{rounded:,.0f}" if 10 <= rounded < 1e6 else f"{rounded:.2g}"
