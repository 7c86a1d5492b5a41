"""Running nets: workspaces, predictors, eager calls and plug-ins."""
