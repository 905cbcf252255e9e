"""A study in words and in a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steepest.analysis.gradients.measuring import Measured, Reference
from steepest.analysis.gradients.subject import NOISY, PATHWISE, PLAIN, SMOOTHED
from steepest.core.statistics import Interval
from steepest.reports.tables import Table, listed, show

FAMILIES = {
    NOISY: "Noise on actions",
    SMOOTHED: "Noise on parameters",
    PLAIN: "One parameter at a time",
    PATHWISE: "Through the plant",
}
_UNKNOWN = "cannot tell"
_DISAGREEING = 0.9  # The cosine below which two objectives are worth telling apart.
_SURPRISE = 0.1  # By which a measured cosine must beat the one that the variance predicts.


def answer(
    estimators: Sequence[Measured],
    references: Sequence[Reference],
    agreements: Sequence[tuple[str, str, Interval | None]],
    batch: int,
) -> Iterator[str]:
    yield _best(estimators)
    for reference in references:
        if sentences := list(_about_family(reference)):
            later = (text[0].upper() + text[1:] for text in sentences[1:])
            yield " ".join([f"{FAMILIES[reference.objective]}: {sentences[0]}", *later])
    for a, b, cosine in agreements:
        if cosine and cosine.high < _DISAGREEING:
            yield f"The gradients of the {a} and of the {b} differ: their cosine is {show_cosine(cosine)}."
    if wild := [each.estimator.name for each in estimators if _has_heavy_tails(each, batch)]:
        yield (
            f"Estimates from {_quoted(wild, 'and')} point better than their variance predicts, as when rare, very "
            "large ones make it up. Go by the measured cosine, not by the steps to 45°."
        )


def table(estimators: Sequence[Measured], batch: int) -> Table:
    rows = [
        [
            each.estimator.name,
            show_steps(each.steps_needed),
            show_cosine(each.quality.cosine),
            show(each.quality.noise.value / batch, 3) if each.estimator.scaled else "no scale",
            each.estimator.objective,
        ]
        for each in estimators
    ]
    return Table(["estimator", "steps to 45°", "cosine", "variance", "gradient of"], rows)


def title(settings: Mapping[str, Any]) -> str:
    return f"Gradients on {settings['task']}, at a {settings['start']} policy ({settings['policy']})"


def legend(batch: int) -> str:
    return (
        "Steps to 45°: the simulator steps that bring an estimate within 45° of the true gradient; fewer is better.\n"
        f"Cosine (1 is the true direction) and variance are of one estimate from {batch:,} steps. "
        "Brackets hold 95% intervals."
    )


def describe(reference: Reference) -> str:
    what = f"The reference is the gradient of the {reference.objective}"
    if reference.kind == "exact":
        return f"{what}: exact."
    sample, accuracy = reference.sample, reference.accuracy
    source = f"exact gradients at {2 * sample.groups.sum():,.0f} perturbations"
    source = f"{sample.steps.sum():,.0f} independent steps" if reference.kind == "sampled" else source
    truth = "the truth"
    if reference.objective == PLAIN:
        source, truth = f"{source} of finite differences, whose bias is not measured", "their true mean"
    worth = f"cosine to {truth} {show_cosine(accuracy)}" if accuracy else "it shows no direction"
    return f"{what}, from {source}; {worth}."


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


def _best(estimators: Sequence[Measured]) -> str:
    """Of estimators in order. They are separated only when their intervals do not overlap."""
    if all(each.flat for each in estimators):
        return "No exploration changed the return in these episodes, so no estimator had anything to follow."
    best, steps = estimators[0].estimator.name, estimators[0].steps_needed
    if not (steps and math.isfinite(steps.high)):
        return "The data cannot tell how many steps any estimator needs. Give the study more steps."
    rivals = [
        each.estimator.name for each in estimators[1:] if not each.steps_needed or each.steps_needed.low <= steps.high
    ]
    text = (
        f"The cheapest useful direction {'seems to come' if rivals else 'comes'} from “{best}”: by its mean and "
        f"variance, it gets within 45° of its reference in {show_steps(steps)} steps."
    )
    if steps.value < (least := estimators[0].sample.group_steps):
        text += f" That is extrapolated from estimates of about {_rounded(least)} steps each."
    if len(rivals) > 3:
        return f"{text} The data cannot separate it from {len(rivals)} of the others."
    return text + (f" The data cannot separate it from {_quoted(rivals)}." if rivals else "")


def _has_heavy_tails(each: Measured, batch: int) -> bool:
    expected, cosine = each.quality.cosine_after(batch), each.quality.cosine
    return bool(expected is not None and cosine and cosine.low > expected + _SURPRISE)


def _about_family(reference: Reference) -> Iterator[str]:
    family = reference.judged
    if all(each.flat for each in family):
        yield "episodes that were compared all had the same return."
        return
    if not reference.accuracy:
        zero = reference.kind == "exact"
        yield ("the gradient is zero." if zero else "in this many steps, the noise hides the gradient.")
    unbiased = sorted((each for each in family if each.estimator.unbiased), key=lambda each: each.quality.noise.value)
    if len(unbiased) > 1 and 0 < unbiased[0].quality.noise.high < unbiased[-1].quality.noise.low:
        least, most = unbiased[0], unbiased[-1]
        ratio = most.quality.noise.value / least.quality.noise.value
        yield (
            f"among unbiased estimators, “{most.estimator.name}” has about {_rounded(ratio)} times the variance "
            f"of “{least.estimator.name}”."
        )
    if astray := [each.estimator.name for each in family if each.quality.steps and each.quality.steps.low == math.inf]:
        yield f"bias keeps {_quoted(astray, 'and')} more than 45° off, however many steps are spent."


def _quoted(names: list[str], conjunction: str = "or") -> str:
    return listed([f"“{name}”" for name in names], conjunction)


def _rounded(number: float) -> str:
    rounded = float(f"{number:.2g}")
    if 1e6 <= rounded < 1e9:
        return f"{rounded / 1e6:g}M"
    return f"{rounded:,.0f}" if 10 <= rounded < 1e6 else f"{rounded:.2g}"
