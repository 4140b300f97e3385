"""From YAML to frozen, validated nodesets."""
