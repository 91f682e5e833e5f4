"""`aiquery serve`: the agent loop behind the Supervisor API.

lifecycle -> guard -> routes -> requests -> runs -> store, traces
"""
