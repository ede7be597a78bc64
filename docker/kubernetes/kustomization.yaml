apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpupool

resources:
  - namespace.yaml
  - vault.yaml
  - daemonset.yaml
  - service.yaml
  - networkpolicy.yaml

# Where you have pushed the image.
images:
  - {name: gpupool, newName: gpupool, newTag: 0.2.0}

# gpupool init writes secrets/, which git ignores. ca.key and admin.token stay out of the cluster.
secretGenerator:
  - name: gpupool
    files: [secrets/gpupoold.ini, secrets/tls.crt, secrets/tls.key]
    # Under one name, a change reaches the running daemons, and no lease is lost.
    options: {disableNameSuffixHash: true}
