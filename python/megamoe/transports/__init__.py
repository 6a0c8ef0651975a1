"""How ranks reach each other. Each transport is a module that makes the `Transport` of protocol.py."""
