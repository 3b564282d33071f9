"""The Jinja templates for all text that surecall adds to a prompt. See `surecall.prompt_loader`."""
