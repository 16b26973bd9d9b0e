"""Verifies the graph after every pass. For users the compiler does so only once at each level, which is quicker."""

import functools
import inspect

from wavegen import pipeline
from wavegen.ir import CompilerError, Graph
from wavegen.ir.verifier import verify

# A pass is any function that pipeline.py imports which takes a `graph` and gives one.
PASSES = {
    name
    for name, function in inspect.getmembers(pipeline, inspect.isfunction)
    if function.__annotations__.get("graph") == function.__annotations__.get("return") == "Graph" and name != "verify"
}


def verified(run):
    @functools.wraps(run)
    def run_and_verify(*args, **options):
        result = run(*args, **options)
        try:
            verify(result if isinstance(result, Graph) else result.graph)
        except CompilerError as error:
            raise CompilerError(f"after {run.__name__}, {error.message}", error.location) from None
        return result

    return run_and_verify


def verify_every_pass():
    for name in (*PASSES, "narrow_integers"):
        setattr(pipeline, name, verified(getattr(pipeline, name)))
