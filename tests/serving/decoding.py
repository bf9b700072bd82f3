"""A middleware that says in a header how many files a server decoded during a request."""

from unittest.mock import create_autospec

from vllm.multimodal.media.image import ImageMediaIO

original = ImageMediaIO._convert_image_mode
last_step = ImageMediaIO._convert_image_mode = create_autospec(original, side_effect=original)


async def count(request, call_next):
    before = last_step.call_count
    response = await call_next(request)
    response.headers["x-decoded"] = str(last_step.call_count - before)
    return response
