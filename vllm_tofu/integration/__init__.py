"""All that touches vLLM's insides. Each wrapper here gets the original method first."""
