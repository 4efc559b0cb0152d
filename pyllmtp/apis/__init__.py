"""The bodies and replies of the HTTP APIs, which `server/` and `compat/` share."""
