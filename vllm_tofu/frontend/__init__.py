"""A request's way through the plugin, for HTTP and offline alike."""
