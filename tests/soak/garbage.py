"""A refused request's body lives on in its traceback until Python next collects garbage."""

import gc


class Collect:
    """Middleware that does so on request. Written for ASGI, it lets disconnections through."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/collect":
            gc.collect()
        await self.app(scope, receive, send)
