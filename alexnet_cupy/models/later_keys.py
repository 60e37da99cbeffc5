"""Keys that joined a stored record after the first release, whose reader may refuse a key that it does not know."""

from typing import Any, ClassVar

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer


class WithLaterKeys(BaseModel):
    later_keys: ClassVar[tuple[str, ...]] = ()
    """Left out while they have their defaults, so that a file which uses nothing new stays as it was."""

    @model_serializer(mode="wrap")
    def _without_unused(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = {key for key in self.later_keys if getattr(self, key) == type(self).model_fields[key].default}
        return {key: value for key, value in serialise(self).items() if key not in unused}
