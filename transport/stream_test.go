//go:build linux

package transport_test

import (
	"testing"

	st "github.com/ringlane/ringlane/internal/streamtest"
	"github.com/ringlane/ringlane/transport"
)

func TestStreamNet(t *testing.T) { st.Run(t, st.Loopback(st.Net)) }

func TestStreamTCP(t *testing.T) { st.Run(t, st.Loopback(st.TCP)) }

func TestStreamSHM(t *testing.T) { runInEveryMode(t, st.Loopback(st.SHM)) }

func runInEveryMode(t *testing.T, l st.Link) {
	t.Run("adaptive", func(t *testing.T) { st.Run(t, l) })
	t.Run("busy", func(t *testing.T) { st.Run(t, l.Waiting(transport.WaitBusy)) })
	t.Run("sleep", func(t *testing.T) { st.Run(t, l.Waiting(transport.WaitSleep)) })
}
