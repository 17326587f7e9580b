apiVersion: v2
name: baton
description: A disaggregated prefill/decode LLM serving cluster
version: 0.1.0
appVersion: 0.1.0
annotations:
  baton/ray-version: 2.61.0  # the Ray in the image; the operator needs it for token authentication
