"""A middleware that says in a header how many files a server decoded during a request."""

from unittest.mock import patch

from vllm.multimodal.media.image import ImageMediaIO


async def count(request, call_next):
    original = ImageMediaIO._convert_image_mode
    with patch.object(ImageMediaIO, original.__name__, autospec=True, side_effect=original) as step:
        response = await call_next(request)
    response.headers["x-decoded"] = str(step.call_count)
    return response
