"""The conformance kit's cases of attention, with each library's kernels first."""

import pytest
from hal_drivers.cuda.trial import _trying

import hal
from hal.conformance.case import Declined, all_cases
from hal.conformance.cases.real_shapes import REAL
from hal.conformance.harness import CATALOGUE
from hal.conformance.trial import Trial

from .layers import LAYERS, documented
from .subjects import ON_A_GPU, SUBJECTS, leading

SOFTMAX = hal.Attention, hal.RaggedAttention, hal.LatentAttention
# Cases about the core, about other kernels, or that name the catalogue's own sizes.
ELSEWHERE = (
    "refusals/",
    "check_mode/",
    "kernel_choice/",
    "delta/",
    "forks/an_export_has_one_form",
    "stalls/nothing_compiles",
)
# float16 runs the same code, and on a GPU FlashInfer would compile every module again for it.
IN_FLOAT16 = () if ON_A_GPU else ("rows/rows_come_in_any_order", "quantised/scales_may_be")
# A second build or architecture shares most of its code with the first.
FOR_A_VARIANT = "attention/", "graphs/", "quantised/", "addresses/", "rows/padding"
# FlashMLA's emulation is slow at its sizes.
FOR_FLASHMLA = (
    "entries/a_token",
    "entries/an_unseen",
    "graphs/one_graph",
    "tensors/",
    "engine_caches/parts",
)


def served(library):
    return (hal.SparseAttention,) if library == "flashmla" else SOFTMAX


def chosen(subject, case):
    layer = (CATALOGUE | REAL).get(case.arguments.get("name", "mla"))
    library = SUBJECTS[subject].library
    if not layer or not isinstance(layer.spec, served(library)) or case.id.startswith(ELSEWHERE):
        return False
    if library == "flashmla":
        emulated = subject == library and case.id.startswith(FOR_FLASHMLA)
        if case.arguments["name"] not in LAYERS or not (ON_A_GPU or emulated):
            return False
    if "-" in subject and not ON_A_GPU and not case.id.startswith(FOR_A_VARIANT):
        return False
    typed = case.dtype == "bfloat16" or (case.dtype == "float16" and case.id.startswith(IN_FLOAT16))
    return typed and (ON_A_GPU or not case.traits.on_device)


CASES = [(s, name) for s in SUBJECTS for name, case in all_cases().items() if chosen(s, case)]


@pytest.fixture(scope="module")
def library(request):
    """A driver on which one library's kernels come first."""
    with leading(request.param) as driver:
        yield driver


class LibraryTrial(Trial):
    def layer(self, name):
        return LAYERS.get(name) or super().layer(name)


@pytest.fixture
def left_to_others(library, monkeypatch):
    """The jobs that the library should have served, and another kernel ran unasked."""
    found, asked, explained = set(), [], []

    def watched_open(*args, **options):
        runtime = hal.Driver.open(library, *args, **options)
        if not _trying.get():
            asked.extend(options.get("kernels") or ())
            explained.append(runtime.explain())
        return runtime

    def watch(run):
        def watched(kernel, plan, call, cache, workspace):
            setup = kernel.setup
            ours = setup.driver is library and not asked and not _trying.get()
            if ours and documented(library.subject, setup, cache):
                found.add(f"{kernel.name} ran {setup.role} of {setup.spec}:\n{explained[-1]}")
            run(kernel, plan, call, cache, workspace)

        return watched

    monkeypatch.setattr(library, "open", watched_open)
    for kernel in (*library.kernels(), *library.fallbacks()):
        specs = set(kernel.specs) & set(served(library.subject.library))
        attends = specs and set(kernel.roles) - {"write", "gather"}
        if attends and not kernel.name.startswith(library.subject.library):
            monkeypatch.setattr(kernel, "run", watch(kernel.run))
    return found


@pytest.mark.parametrize("library, name", CASES, indirect=["library"])
def test_conformance(library, left_to_others, name):
    try:
        LibraryTrial(library, all_cases()[name]).run()
    except Declined as reason:
        pytest.skip(str(reason))
    assert not left_to_others, "\n".join(left_to_others)
