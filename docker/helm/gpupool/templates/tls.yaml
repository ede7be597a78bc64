{{- $tls := .Values.tls -}}
{{- $service := include "gpupool.serviceName" . -}}
{{- $names := concat (list $service (printf "gpupool.%s.svc" .Release.Namespace)) $tls.extraNames | sortAlpha | uniq -}}
{{- if and $tls.secret $tls.issuerRef }}
  {{- fail "set either tls.secret or tls.issuerRef" }}
{{- else if $tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "gpupool.metadata" (list . "gpupool-tls") | nindent 2 }}
spec:
  secretName: gpupool-tls
  issuerRef: {{ toJson $tls.issuerRef }}
  dnsNames: {{ toJson $names }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256}
{{- else if not $tls.secret }}
  {{- $old := lookup "v1" "Secret" .Release.Namespace "gpupool-tls" }}
  {{- $data := $old.data }}
  {{- if not $data }}
    {{- /* The CA's key is dropped, so that nobody can sign a second certificate. */}}
    {{- $ca := genCA "gpupool CA" 3650 }}
    {{- $server := genSignedCert "gpupool server" nil $names 3650 $ca }}
    {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $server.Cert) "tls.key" (b64enc $server.Key) }}
  {{- else if ne (dig "metadata" "annotations" "gpupool/names" "" $old) (join "," $names) }}
    {{- fail (printf "the certificate in the Secret gpupool-tls was not made for the names %s. Delete that Secret to get a new one, and then give clients the new ca.crt" (join "," $names)) }}
  {{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "gpupool.metadata" (list . "gpupool-tls") | nindent 2 }}
  annotations: {gpupool/names: {{ join "," $names | quote }}}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
