# Three nodes, each with its own volume. docs/install.md says how to make the secret.

# Gives each node a name. The nodes must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: keelmq-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: keelmq }
  ports:
    - { name: cluster, port: 7883, targetPort: cluster }
    - { name: admin, port: 9883, targetPort: admin }
---
# For clients. It leads only to the nodes that are ready.
apiVersion: v1
kind: Service
metadata:
  name: keelmq
spec:
  selector: { app.kubernetes.io/name: keelmq }
  ports:
    - { name: mqtt, port: 1883, targetPort: mqtt }
---
# A shard needs two of its three replicas.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keelmq
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: keelmq }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: keelmq
spec:
  serviceName: keelmq-nodes
  replicas: 3
  # In order, the first node would wait for ever for the others.
  podManagementPolicy: Parallel
  # A node that has restarted catches up before the next one stops.
  minReadySeconds: 10
  selector:
    matchLabels: { app.kubernetes.io/name: keelmq }
  template:
    metadata:
      labels: { app.kubernetes.io/name: keelmq }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1883
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: { app.kubernetes.io/name: keelmq }
      containers:
        - name: keelmq
          # From `./x image`. Push it to your registry, and name it here.
          image: keelmq
          imagePullPolicy: IfNotPresent
          env:
            - name: KEELMQ_NODE__NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: KEELMQ_CLUSTER__ADVERTISE
              value: $(KEELMQ_NODE__NAME).keelmq-nodes:7883
            - name: KEELMQ_CLUSTER__SEEDS
              value: keelmq-0.keelmq-nodes:7883,keelmq-1.keelmq-nodes:7883,keelmq-2.keelmq-nodes:7883
            - name: KEELMQ_CLUSTER__BIND
              value: 0.0.0.0:7883
            - name: KEELMQ_CLUSTER__SECRET_FILE
              value: /etc/keelmq/secrets/cluster.secret
            - name: KEELMQ_AUTH__PASSWORD_FILE
              value: /etc/keelmq/secrets/passwd
            - name: KEELMQ_ADMIN__BIND
              value: 0.0.0.0:9883
            - name: KEELMQ_ADMIN__TOKEN_FILE
              value: /etc/keelmq/secrets/admin.token
            - name: KEELMQ_ADMIN__READ_ONLY_TOKEN_FILE
              value: /etc/keelmq/secrets/read-only.token
            - name: KEELMQ_LOG__FORMAT
              value: json
          ports:
            - { name: mqtt, containerPort: 1883 }
            - { name: cluster, containerPort: 7883 }
            - { name: admin, containerPort: 9883 }
          # Nothing answers until the data is recovered.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/keelmq }
            - { name: secrets, mountPath: /etc/keelmq/secrets, readOnly: true }
      volumes:
        - name: secrets
          secret: { secretName: keelmq, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
