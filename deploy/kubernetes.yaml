# Three nodes with one configuration. See docs/deploying.md.
#
# A name for each pod, which follows it when its address changes.
apiVersion: v1
kind: Service
metadata:
  name: rangelog-nodes
spec:
  clusterIP: None
  # No node is ready until its peers can reach it, so the names must not wait for readiness.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: rangelog }
  ports:
    - { name: peer, port: 7401 }
---
# For clients: any node that is ready.
apiVersion: v1
kind: Service
metadata:
  name: rangelog
spec:
  selector: { app.kubernetes.io/name: rangelog }
  ports:
    - { name: grpc, port: 7400 }
    - { name: http, port: 7402 }
    - { name: kafka, port: 9092 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rangelog
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: rangelog }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rangelog
spec:
  serviceName: rangelog-nodes
  replicas: 3
  # The founders wait for each other, so the first would never be ready alone.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: rangelog }
  template:
    metadata:
      labels: { app.kubernetes.io/name: rangelog }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "7402" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: { app.kubernetes.io/name: rangelog }
      containers:
        - name: rangelog
          image: rangelog:local # Build it with ./docker-cluster.sh image, push it to your registry, and name it here.
          args: [serve]
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
            - { name: RANGELOG_NODE_ID, value: "$(POD)" }
            - { name: RANGELOG_PEERS, value: "0=rangelog-0.rangelog-nodes:7401,1=rangelog-1.rangelog-nodes:7401,2=rangelog-2.rangelog-nodes:7401" }
            - { name: RANGELOG_PEER_ADVERTISE, value: "$(POD).rangelog-nodes:7401" }
            - { name: RANGELOG_ADVERTISE, value: "$(POD).rangelog-nodes.$(NAMESPACE).svc:7400" }
            # Every pod that can reach these may do anything. docs/deploying.md says what to put here instead.
            - { name: RANGELOG_INSECURE, value: "true" }
            - { name: RANGELOG_LOG_FORMAT, value: "json" }
          ports:
            - { name: grpc, containerPort: 7400 }
            - { name: peer, containerPort: 7401 }
            - { name: http, containerPort: 7402 }
            - { name: kafka, containerPort: 9092 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          # A restarted pod is ready once nothing is under-replicated. Updates and drains wait for that.
          readinessProbe:
            httpGet: { path: "/readyz?caught-up", port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
