"""The agent loop, its tools and their approvals.

Agents.converse -> own_loop, remote_loop -> loop -> tool -> python_tools, mcp_tools, sub_agents
"""
