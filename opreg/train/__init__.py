"""Models, layers, initializers and optimizer builders."""
