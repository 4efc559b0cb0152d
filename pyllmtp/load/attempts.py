"""Loading with the companions that were found, or without those that would spoil the load."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from pyllmtp.errors import ModelLoadError, PyllmtpError
from pyllmtp.load.engine_files import EngineFiles, warn_no_projector
from pyllmtp.load.plan import LoadPlan
from pyllmtp.load.plan_messages import check_fit, gib, why_it_cannot_fit

logger = logging.getLogger("pyllmtp")
Loaded = TypeVar("Loaded")

# Many people who open a model never send it an image, so a projector that they did not ask for
# must leave them this share of the context.
_MIN_CONTEXT_SHARE = 0.75


def load_what_works(
    found: EngineFiles,
    make_plan: Callable[[EngineFiles], LoadPlan],
    load: Callable[[LoadPlan], Loaded],
) -> tuple[LoadPlan, Loaded]:
    """Calls `load` with every file, and then without optional ones until it succeeds.

    Whatever is left out, or costs context or GPU layers, is reported. If the model fails even
    with no optional file, that error is raised and no companion is blamed.
    """
    # Both are keyed by (has its optional drafter, has a projector).
    plans: dict[tuple[bool, bool], LoadPlan] = {}
    failures: dict[tuple[bool, bool], str] = {}

    def plan_for(files: EngineFiles) -> LoadPlan:
        if _companions(files) not in plans:
            plans[_companions(files)] = make_plan(files)
        return plans[_companions(files)]

    *with_optional, bare = _attempts(found)
    for files in with_optional:
        try:
            plan = plan_for(files)
            # Where the model is tried although it may not fit, a companion must not be the cause.
            if check_fit(plan) and not check_fit(plan_for(bare)):
                raise ModelLoadError(why_it_cannot_fit(plan))
            if plan.is_reduced and files.projector_is_optional:
                _check_projector_cost(plan, plan_for(files.without_projector()))
            cost = _cost(plan, plan_for(bare)) if plan.is_reduced else None
            loaded = load(plan)
        except PyllmtpError as error:
            failures[_companions(files)] = str(error)
            continue
        if cost:
            _warn_about_cost(files, cost)
        break
    else:
        files, plan = bare, plan_for(bare)
        loaded = load(plan)

    has_drafter, has_projector = _companions(files)
    if found.projector and not has_projector:
        warn_no_projector(f"{found.projector.path} was left out. {failures[has_drafter, True]}")
    if found.drafter and not files.drafter:
        logger.warning("%s was left out. %s", found.drafter.path, failures[True, has_projector])
    if found.head and not files.head:
        problem = f"{found.head.path} was left out. {failures[True, has_projector]}"
        plan = replace(plan, files=files.without_head(problem))
    return plan, loaded


def _attempts(found: EngineFiles) -> list[EngineFiles]:
    """The projector is given up before the head. The last attempt has no optional file."""
    attempts = [found]
    if found.projector_is_optional:
        attempts.append(found.without_projector())
    if found.head_is_optional:
        attempts += [attempt.without_head() for attempt in attempts]
    elif found.drafter_is_optional:
        attempts += [attempt.without_drafter() for attempt in attempts]
    return attempts


def _companions(files: EngineFiles) -> tuple[bool, bool]:
    return files.head_is_optional or files.drafter_is_optional, files.projector is not None


def _gpu_weights(plan: LoadPlan) -> int:
    weights = (plan.memory[card.name]["weights"] for card in plan.free.cards)
    return sum(weights) + plan.settings.expert_cache


def _cost(plan: LoadPlan, without: LoadPlan) -> str | None:
    """What the model gives up in `plan`, compared with the plan `without` a companion."""
    losses = []
    if plan.n_ctx < without.n_ctx:
        losses.append(f"the context is {plan.n_ctx} tokens instead of {without.n_ctx}")
    if (moved := _gpu_weights(without) - _gpu_weights(plan)) > 0:
        losses.append(f"{gib(moved)} of weights move from the GPU to the CPU")
    if without.settings.has_head and not plan.settings.has_head:
        losses.append("the head is not loaded")
    return ", and ".join(losses) or None


def _check_projector_cost(plan: LoadPlan, without: LoadPlan) -> None:
    loses_context = plan.n_ctx < _MIN_CONTEXT_SHARE * without.n_ctx
    loses_head = without.settings.has_head and not plan.settings.has_head
    if loses_context or loses_head or _gpu_weights(plan) < _gpu_weights(without):
        raise ModelLoadError(
            f"With it, {_cost(plan, without)}. Give its path as mmproj to load it anyway."
        )


def _warn_about_cost(files: EngineFiles, cost: str) -> None:
    names, remedies = [], []
    if files.head and files.head_is_optional:
        names.append(files.head.path.name)
        remedies.append("spec_type='ngram' (--spec-type ngram) leaves out the head")
    if files.drafter and files.drafter_is_optional:
        names.append(files.drafter.path.name)
        remedies.append("spec_type='ngram' (--spec-type ngram) leaves out the drafter")
    if files.projector and files.projector_is_optional:
        names.append(files.projector.path.name)
        remedies.append("mmproj=None (--no-mmproj) leaves out the projector")
    logger.warning("To make room for %s, %s. %s.", " and ".join(names), cost, "; ".join(remedies))
