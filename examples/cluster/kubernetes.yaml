# kubectl apply -f kubernetes.yaml, on Kubernetes 1.29 or later.
# Set the image, which needs edgefuse and train.py, and the claim, which every pod must be able to write.
# Deleting the Job and applying it again resumes from the last checkpoint.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # headless, which gives the first pod the name train-0.train
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
# The workers' traffic is not authenticated, so only they may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      batch.kubernetes.io/job-name: train
  ingress:
    - from:
        - podSelector:
            matchLabels:
              batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4 # the same as parallelism and WORLD_SIZE
  parallelism: 4
  backoffLimitPerIndex: 0 # a new process cannot join a running job, so the others go on without a lost pod
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # the workers save on SIGTERM
      containers:
        - name: worker
          image: registry.example.com/train:latest
          command:
            - sh
            - -c
            - until getent hosts "$MASTER_ADDR"; do sleep 1; done; exec python train.py /data/pieces /data/run
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "4"
            - name: MASTER_ADDR
              value: train-0.train
            - name: MASTER_PORT
              value: "29500"
            - name: OMP_NUM_THREADS
              value: "16"
            - name: EDGEFUSE_DATA_DIR # baselines must outlive the pod
              value: /data/edgefuse
            - name: EDGEFUSE_MACHINE # and belong to the node, whatever the pod is called
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            limits:
              cpu: "16"
              memory: 64Gi
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: graph-data
