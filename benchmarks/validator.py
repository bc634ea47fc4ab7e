from tests.support.plan_validator import validate

__all__ = ["validate"]
