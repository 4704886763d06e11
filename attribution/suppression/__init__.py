"""From a behaviour to an edit that removes it, within a limit on damage."""
