//go:build linux

package transport_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

func TestStreamNet(t *testing.T) { st.Run(t, plainLink) }

func TestStreamTCP(t *testing.T) { st.Run(t, tcpLink) }

func TestStreamSHM(t *testing.T) { runInEveryMode(t, shmLink) }

func runInEveryMode(t *testing.T, l st.Link) {
	t.Run("adaptive", func(t *testing.T) { st.Run(t, l) })
	t.Run("busy", func(t *testing.T) { st.Run(t, l.Waiting(transport.WaitBusy)) })
	t.Run("sleep", func(t *testing.T) { st.Run(t, l.Waiting(transport.WaitSleep)) })
}

func TestStreamModel(t *testing.T) {
	startModel(t)
	runInEveryMode(t, modelLink)
}

// startModel gives the process a device for the length of the test. It must end idle, and
// never have met a peer without a receive or a full completion queue.
func startModel(t *testing.T, cards ...model.Card) *model.Model {
	t.Helper()
	st.CheckLeaks(t)
	m := model.StartWith(t, model.Machine{Cards: cards})
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		st.Eventually(t, "the device to be idle", func() bool { return m.Counters().Live == model.Live{} })
		st.Equal(t, "the count of receiver-not-ready events", m.Counters().RNR, 0)
		st.Equal(t, "the count of completion queue overruns", m.Counters().Overruns, 0)
	})
	return m
}
