from tests.support.published_plans import PIPEOFFLOAD, offload_case

__all__ = ["PIPEOFFLOAD", "offload_case"]
