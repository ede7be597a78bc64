{{- if .Values.dra.enabled -}}
# A higher count puts several shares on one GPU, and can crash the scheduler of Kubernetes 1.34.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupool-one-gpu-per-request
  labels: {app.kubernetes.io/name: gpupool-dra}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        # Their specs cannot be changed.
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
  variables:
    - name: spec
      expression: 'request.kind.kind == "ResourceClaim" ? dyn(object).spec : dyn(object).spec.spec'
  validations:
    - expression: >-
        variables.spec.?devices.?requests.orValue([]).all(each,
          (has(each.exactly) ? [each.exactly] : each.?firstAvailable.orValue([])).all(choice,
            choice.deviceClassName != "{{ .Values.dra.deviceClassName }}" || choice.?count.orValue(0) == 1))
      message: >-
        a request of the class {{ .Values.dra.deviceClassName }} must have a count of 1;
        for several GPUs, make one request for each
---
{{ include "gpupool.enforce" "gpupool-one-gpu-per-request" }}
{{- end }}
