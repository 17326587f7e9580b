{{- /*
Generated once, then read back, so an upgrade keeps them and any edits. They outlive the release:
a second release may share the keys, and KubeRay's cleanup Job reads the token.
*/}}
{{- range $secret, $key := dict "apiKeys" "keys" "adminKey" "key" "rayToken" "auth_token" "redis" "password" }}
{{- if not (get $.Values.secrets $secret).existingSecret }}
{{- $name := include "baton.secret" (list $ $secret) | trimAll "\"" }}
{{- $live := lookup "v1" "Secret" $.Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{ include "baton.labels" (list $ "secret") }}
  annotations: {helm.sh/resource-policy: keep}
data:
  {{ $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $live | quote }}
{{- end }}
{{- end }}
