"""How often each method's verdict passes a wrong answer, and fails a right one."""
