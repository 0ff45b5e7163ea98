"""Says which GPUs any wheel, library or tree has code for. Private, and never imports torch.

reader -> inventory -> coverage (what each GPU gets) -> rules (findings) -> verdict -> report

policy holds the terms that the last three share, and site_policy a site's changes to the findings.
"""
