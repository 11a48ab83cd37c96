"""Adapts a profile's findings for one part of a pipeline, whose recipe is given by part."""

import pandas as pd

from etprof.analysis.evidence import Evidence
from etprof.analysis.profile_group import fix_for_member

# These replace the whole fix of a profile's finding.
_OWN_FIXES = {
    "clipping": "The ranges come from the part's calls for all of the inputs, so pass more inputs.",
    "large-arena": "The arena is planned for the largest call that the part gets.",
}


def is_part(evidence: Evidence) -> bool:
    return "part" in evidence.measurement.facts


def adapt_findings(findings: pd.DataFrame, evidence: Evidence) -> pd.DataFrame:
    part = evidence.summary["part"]
    fixes = []
    for row in findings.itertuples():
        fix = fix_for_member(_OWN_FIXES.get(row.code, row.fix), f"run[{part!r}]")
        if row.recipe is not None:
            code = row.recipe.code
            fix = fix.replace(f"recipe={code}", f"recipe=run.recipes | {{{part!r}: {code}}}")
        fixes.append(fix.replace("takes the output", "takes the part's output"))
    return findings.assign(fix=fixes) if fixes else findings
