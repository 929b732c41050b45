"""Stands in for the times that the engine measures, so that no test depends on this machine's."""

from kilnlm_runtime.engine.speculation.costs import StepCosts
from kilnlm_runtime.engine.speculation.head import HeadDrafter

# A plain step's seconds, by how a head then drafts for a lone job.
WAYS = {"speculate": 0.002, "draft": 1.0}


def set_costs(patch, row=0.01, way="draft", head=0.01):
    """Of a drafted row, and of the head's step, in plain steps."""
    patch.setattr(StepCosts, "plain", lambda *_: WAYS[way])
    patch.setattr(StepCosts, "is_in_doubt", lambda *_: False)
    patch.setattr(
        StepCosts, "ratio", lambda _, jobs, drafted, looped=False: 1 + (row + head * looped) * drafted
    )
    patch.setattr(HeadDrafter, "cost", lambda *_: head)


def trust_the_head(patch):
    """Even one with random weights."""
    patch.setattr(HeadDrafter, "odds", lambda *_: [0.999] * 7)


def calls_of(model, patch):
    """The names of the module's functions, as they are called from now on."""
    names, call = [], model.module.call
    patch.setattr(model.module, "call", lambda name, *arguments: names.append(name) or call(name, *arguments))
    return names
