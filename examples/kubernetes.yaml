# perftest between two pods, with no privileges, device plug-in or host network. Build the image of the
# Dockerfile, push it to your registry and name it below. Then:
#
#     kubectl apply --filename examples/kubernetes.yaml
#     kubectl wait --for condition=complete --timeout 5m job/perftest
#     kubectl logs --selector job-name=perftest --tail -1
#     kubectl delete --filename examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: perftest
spec:
  # It only gives the pods names. RoCE cannot pass through a Service's own address, which is translated.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: perftest
---
apiVersion: batch/v1
kind: Job
metadata:
  name: perftest
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  activeDeadlineSeconds: 300
  template:
    spec:
      subdomain: perftest
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: perftest
          image: registry.example.com/ferrule
          command: [ferrule, run, --require-traffic, --, bash, -c]
          args:
            - |
              [[ $JOB_COMPLETION_INDEX == 0 ]] && exec ib_write_bw -F
              # The server's pod may start later.
              for _ in {1..120}; do
                ib_write_bw -F perftest-0.perftest && exit
                sleep 1
              done
              exit 1
          resources:
            # Each end polls.
            requests: {cpu: "1", memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
