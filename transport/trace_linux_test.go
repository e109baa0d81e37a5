package transport_test

import (
	"net/http/httptrace"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/streamtest"
)

func TestTraceSeesOutcomeOfDial(t *testing.T) {
	for _, name := range []string{streamtest.SHM, streamtest.TCP} {
		var outcomes []error
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			ConnectDone: func(_, _ string, err error) { outcomes = append(outcomes, err) },
		})
		link := streamtest.Loopback(name)
		l := link.Listen(t)
		c, err := link.Dialer().DialContext(ctx, "tcp", l.Addr().String())
		streamtest.Must(t, err)
		streamtest.Equal(t, "link", streamtest.LinkOf(streamtest.Keep(t, c)), name)
		streamtest.Must(t, l.Close())
		_, err = link.Dialer().DialContext(ctx, "tcp", l.Addr().String())
		streamtest.WantAny(t, err, syscall.ECONNREFUSED)

		if len(outcomes) != 2 || outcomes[0] != nil {
			t.Fatalf("on %s ConnectDone saw %v, want a success and a refusal", name, outcomes)
		}
		streamtest.WantAny(t, outcomes[1], syscall.ECONNREFUSED)
	}
}
