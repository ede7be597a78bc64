{{- /* The tokens and the config are in one file, since the config has the hashes of new tokens. */ -}}
{{- $tenants := deepCopy (.Values.tenants | default dict) -}}
{{- $dra := .Values.dra -}}
{{- if .Values.configSecret }}
  {{- if $tenants }}
    {{- fail "set either tenants or configSecret, since that Secret is the whole config" }}
  {{- end }}
  {{- if and $dra.enabled (not $dra.tokenSecret) }}
    {{- fail "with configSecret, set dra.tokenSecret to a Secret that has the token of one of its admins" }}
  {{- end }}
{{- else }}
  {{- $made := list }}
  {{- if not $tenants.admin }}
    {{- $made = append $made "admin" }}
  {{- end }}
  {{- if and $dra.enabled $dra.tokenSecret }}
    {{- if ne (dig "dra" "role" "" $tenants) "admin" }}
      {{- fail "with dra.tokenSecret, give tenants.dra that token's tokenSha256 and the role admin" }}
    {{- end }}
  {{- else if $dra.enabled }}
    {{- if $tenants.dra }}
      {{- fail "tenants.dra is the driver's tenant: set dra.tokenSecret too, or choose another name" }}
    {{- end }}
    {{- $made = append $made "dra" }}
  {{- end }}
  {{- range $tenant := $made }}
    {{- $secret := list $ (print "gpupool-" $tenant) }}
    {{- $token := include "gpupool.token" $secret }}
    {{- $_ := set $tenants $tenant (dict "role" "admin" "tokenSha256" (list (sha256sum $token))) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "gpupool.metadata" $secret | nindent 2 }}
data:
  token: {{ b64enc $token }}
  {{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "gpupool.metadata" (list . "gpupool-config") | nindent 2 }}
data:
  gpupoold.ini: {{ include "gpupool.config" $tenants | b64enc }}
{{- end }}

{{- define "gpupool.config" }}
{{- range $name, $tenant := . }}
[tenant {{ $name }}]
{{- range $tenant.tokenSha256 }}
token_sha256 = {{ . }}
{{- end }}
role = {{ $tenant.role | default "user" }}
{{- with toString (dig "quota" "" $tenant) }}
quota = {{ . }}
{{- end }}
map = {{ dig "map" true $tenant | ternary "yes" "no" }}
{{ end }}
{{- end }}
