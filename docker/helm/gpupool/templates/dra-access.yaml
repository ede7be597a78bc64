{{- if .Values.dra.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpupool.metadata" (list . "gpupool-dra") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupool-dra
  labels: {app.kubernetes.io/name: gpupool-dra}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpupool-dra
  labels: {app.kubernetes.io/name: gpupool-dra}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupool-dra}
subjects:
  - {kind: ServiceAccount, name: gpupool-dra, namespace: {{ .Release.Namespace }}}
---
# A role cannot tell one slice from another. A pod's token names its node, and so does one from
# kubectl create token gpupool-dra --bound-object-kind Node --bound-object-name NODE.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupool-own-slices
  labels: {app.kubernetes.io/name: gpupool-dra}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpupool-dra"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    # An update can change neither a slice's driver nor its node.
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
  validations:
    - expression: variables.node != ""
      message: gpupool-dra needs a token that is bound to a pod or a node
    - expression: >-
        variables.slice.driver == "{{ .Values.dra.driverName }}" &&
        variables.slice.?nodeName.orValue("") == variables.node
      message: gpupool-dra may change only its own slices of its own node
---
{{ include "gpupool.enforce" "gpupool-own-slices" }}
{{- end }}
