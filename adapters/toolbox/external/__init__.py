"""Tools served by MCP servers and OpenAPI services."""
