version: 1
name: fused_update
fused_update: true
