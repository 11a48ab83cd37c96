"""Adapts a profile's findings for one phase (encoder, prefill or decode) of a language model.

There are two differences. Quality is judged by the KL divergence of the answers, because the SQNR
of logits says little about which token wins. And the advice must work with `profile_generation`,
which takes different arguments from `profile` and cannot be tuned.
"""

import math
import re
from dataclasses import replace

import pandas as pd

from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.finding import SEVERITIES
from etprof.analysis.profile_group import fix_for_member

HURT_KL, RUINED_KL = 0.05, 1.0  # in nats per token
# These findings are errors where the output's SQNR is poor.
_GRADED_BY_SQNR = (
    "quantized-mask",
    "shared-observer",
    "outlier-range",
    "uneven-channels",
    "clipping",
)
_OTHER_BACKEND = re.compile(r"etprof\.profile\(model, args, backend='([^']+)'\)")
# These replace the whole fix of a profile's finding.
_OWN_FIXES = {
    "clipping": "The ranges come from the prompts. Pass more, or use recipe='int8-dynamic'.",
    "large-arena": "The cache and the longest step grow with max_length, so reduce it.",
    "conversion-overhead": "To see whether the recipe is faster, run again with recipe='fp32'.",
}


def is_phase(evidence: Evidence) -> bool:
    return "phase" in evidence.measurement.facts


def kl_of(evidence: Evidence) -> float:
    """Return the KL divergence of the model's answers, or NaN if it was not measured."""
    return evidence.summary.get("kl", math.nan)


def grade(kl: float) -> str:
    """Return the first sentence of a verdict on the answers, or "" if they are close to float."""
    if kl >= RUINED_KL:
        return "The answers are ruined."
    if kl >= HURT_KL:
        return "The answers are hurt."
    return ""


def severity(kl: float) -> str:
    if kl >= RUINED_KL:
        return "error"
    return "warning" if kl >= HURT_KL else "info"


def adapt_findings(findings: pd.DataFrame, evidence: Evidence) -> pd.DataFrame:
    """Adapt a profile's findings to a phase. `hurt-answers` replaces `low-accuracy`."""
    table = findings[findings["code"] != "low-accuracy"].copy()
    table.loc[table["code"].isin(_GRADED_BY_SQNR), "severity"] = severity(kl_of(evidence))
    for index, row in table.iterrows():
        table.at[index, "fix"] = _reword(row["fix"], row["code"], evidence)
    by_severity = table["severity"].map(SEVERITIES.index).argsort(kind="stable")
    return table.iloc[by_severity].reset_index(drop=True)


def _reword(fix: str, code: str, evidence: Evidence) -> str:
    if code in _OWN_FIXES:
        return _OWN_FIXES[code]

    def with_backend(match: re.Match[str]) -> str:
        recipe = replace(evidence.recipe, base=evidence.recipe.base or "fp32", backend=match[1])
        return f"etprof.profile_generation(model, prompts, recipe={recipe.code})"

    fix = _OTHER_BACKEND.sub(with_backend, fix)
    return fix_for_member(fix, f"run.{evidence.summary['phase']}")
