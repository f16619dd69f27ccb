"""One module a command, which joins the other packages into what a user asks for."""
