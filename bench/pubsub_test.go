//go:build linux

package main

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func TestPubsub(t *testing.T) {
	run := measure(t, "pubsub-latency,pubsub-rate,pubsub-large", "shm,udp", "-conns 2")
	if s := run.Results[0].Samples[0]; s.P50 == 0 || s.ServerCPU == 0 {
		t.Errorf("round trips: %+v", s)
	}
	run = measure(t, "pubsub-cpu,pubsub-idle", "shm", "-conns 2 -pace 10k")
	if s := run.Results[0].Samples[0]; s.ClientCPU == 0 || s.ServerCPU != 0 {
		t.Errorf("the publisher's CPU time: %+v", s)
	}
}

func TestPubsubRivals(t *testing.T) {
	proctest.NeedTool(t, "iox-roudi", "iceoryx")
	proctest.NeedTool(t, "/usr/sbin/nats-server", "nats-server")
	run := measure(t, "pubsub-latency,pubsub-rate", "iceoryx,nats", "-conns 2")
	if run.Peers["iceoryx"] == "" || run.Peers["nats"] == "" {
		t.Errorf("the versions are %v", run.Peers)
	}
}
