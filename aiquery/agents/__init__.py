"""The agent loop, its tools, and its HTTP server.

ai_query('supervisor/...') or server -> loop -> dialects -> the model's endpoint
                                             -> tool -> python_tools, mcp_tools, sub_agents
"""
