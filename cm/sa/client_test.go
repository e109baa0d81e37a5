//go:build linux

package sa_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/internal/testing/clayout"
)

var (
	manager = sa.Endpoint{LID: 1, QPN: sa.GeneralServicesQPN, QKey: sa.GeneralServicesQKey}
	standby = sa.Endpoint{GID: clayout.GID(9), LID: 9, SL: 2, PKey: 0x8001, QPN: 77, QKey: 0x1234}
)

// responder is a transport whose far end is a function. It gives each response
// the transaction id of its request, unless the response has staleID.
type responder struct {
	t       testing.TB
	respond func(to sa.Endpoint, request sa.Message) []sa.Message
	asked   []sa.Endpoint
	inbox   chan []byte
	closed  chan struct{}
}

const staleID = 0xdead0000

func newClient(t testing.TB, config sa.Config, respond func(sa.Endpoint, sa.Message) []sa.Message) (*sa.Client, *responder) {
	r := &responder{t: t, respond: respond, inbox: make(chan []byte, 16), closed: make(chan struct{})}
	client, err := sa.NewClient(r, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client, r
}

func (r *responder) Administrator() (sa.Endpoint, error) { return manager, nil }

func (r *responder) Close() error {
	close(r.closed)
	return nil
}

func (r *responder) Send(to sa.Endpoint, wire []byte, _ time.Duration) error {
	var request sa.Message
	unmarshal(r.t, wire, &request)
	r.asked = append(r.asked, to)
	for _, response := range r.respond(to, request) {
		if response.TransactionID != staleID {
			response.TransactionID = 0xabcd<<32 | request.TransactionID // as the kernel marks it
		}
		r.inbox <- marshal(r.t, response)
	}
	return nil
}

func (r *responder) Receive(ctx context.Context) ([]byte, error) {
	select {
	case wire := <-r.inbox:
		return wire, nil
	case <-r.closed:
		return nil, os.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func reply(request sa.Message, status sa.Status, data []byte) []sa.Message {
	return []sa.Message{{Method: request.Method.Response(), Attribute: request.Attribute, Status: status, Data: data}}
}

func redirect(t testing.TB, request sa.Message, to sa.Endpoint) []sa.Message {
	return reply(request, sa.StatusRedirect, marshal(t, sa.ClassPortInfo{Redirect: to}))
}

// wantPath checks a query that the responder echoes, and where it was sent.
func (r *responder) wantPath(t *testing.T, client *sa.Client, asked ...sa.Endpoint) {
	t.Helper()
	r.asked = nil
	path, err := client.Path(t.Context(), clayout.Path(2), sa.PathDGID)
	if err != nil || path != clayout.Path(2) || !slices.Equal(r.asked, asked) {
		t.Fatalf("got %+v, %v after asking %v; want to have asked %v", path, err, r.asked, asked)
	}
}

func TestRedirectIsFollowedAndRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		moved := true
		client, r := newClient(t, sa.Config{Attempts: 2}, func(to sa.Endpoint, request sa.Message) []sa.Message {
			switch {
			case moved && to == manager:
				return redirect(t, request, standby)
			case !moved && to == standby:
				return nil
			default:
				return reply(request, 0, request.Data)
			}
		})
		r.wantPath(t, client, manager, standby)
		r.wantPath(t, client, standby)
		moved = false
		r.wantPath(t, client, standby, standby, manager)
		r.wantPath(t, client, manager)
	})
}

func TestRedirectLoopEnds(t *testing.T) {
	client, r := newClient(t, sa.Config{Timeout: time.Minute}, func(to sa.Endpoint, request sa.Message) []sa.Message {
		if to == manager {
			return redirect(t, request, standby)
		}
		return redirect(t, request, manager)
	})
	if _, err := client.ClassPortInfo(t.Context()); !errors.Is(err, sa.ErrTooManyRedirects) || len(r.asked) != sa.MaxRedirects+1 {
		t.Fatalf("got %v after %d requests", err, len(r.asked))
	}
}

func TestRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		attempt := 0
		client, r := newClient(t, sa.Config{}, func(_ sa.Endpoint, request sa.Message) []sa.Message {
			stale := reply(request, sa.StatusDenied, nil)
			stale[0].TransactionID = staleID
			switch attempt++; attempt {
			case 1:
				return nil
			case 2:
				return reply(request, sa.StatusBusy, nil)
			default:
				return slices.Concat(stale, []sa.Message{request}, reply(request, 0, request.Data))
			}
		})
		r.inbox <- []byte("not a datagram")
		start := time.Now()
		r.wantPath(t, client, manager, manager, manager)
		if got := time.Since(start); got != 4*time.Second {
			t.Errorf("two failed attempts took %v", got)
		}
	})
}

func TestFailures(t *testing.T) {
	table := func(size, length int) []sa.Message {
		return []sa.Message{{Method: sa.MethodGetTableResp, Attribute: sa.AttrPathRecord, RecordSize: size, Data: bytes.Repeat([]byte{1}, length)}}
	}
	request := sa.Message{Method: sa.MethodGetTable, Attribute: sa.AttrPathRecord}
	for name, c := range map[string]struct {
		responses []sa.Message
		want      error
		requests  int
	}{
		"silence":             {nil, os.ErrDeadlineExceeded, 4},
		"always busy":         {reply(request, sa.StatusBusy, nil), sa.StatusBusy, 4},
		"denied":              {reply(request, sa.StatusDenied, nil), sa.StatusDenied, 1},
		"no records":          {reply(request, sa.StatusNoRecords, nil), nil, 1},
		"empty table":         {table(0, 0), nil, 1},
		"cut table":           {table(64, 100), sa.ErrMalformed, 1},
		"short records":       {table(32, 64), sa.ErrMalformed, 1},
		"another attribute":   {reply(sa.Message{Method: sa.MethodGetTable, Attribute: sa.AttrNodeRecord}, 0, nil), sa.ErrMalformed, 1},
		"empty redirect":      {reply(request, sa.StatusRedirect, nil), sa.ErrMalformed, 1},
		"redirect to nowhere": {redirect(t, request, sa.Endpoint{QPN: 1}), sa.ErrMalformed, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client, r := newClient(t, sa.Config{}, func(sa.Endpoint, sa.Message) []sa.Message { return c.responses })
				paths, err := client.Paths(t.Context(), sa.PathRecord{}, 0)
				if !errors.Is(err, c.want) || len(paths) != 0 || len(r.asked) != c.requests {
					t.Errorf("got %v, %v after %d requests; want %v after %d", paths, err, len(r.asked), c.want, c.requests)
				}
			})
		})
	}
}

func TestCancelAndCloseEndRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := newClient(t, sa.Config{}, func(sa.Endpoint, sa.Message) []sa.Message { return nil })
		ctx, cancel := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		ask := func(ctx context.Context, want error) {
			wg.Go(func() {
				if _, err := client.ClassPortInfo(ctx); !errors.Is(err, want) {
					t.Errorf("got %v, want %v", err, want)
				}
			})
			synctest.Wait()
		}
		start := time.Now()
		ask(ctx, context.Canceled) // waits for a response
		ask(ctx, context.Canceled) // waits for its turn
		cancel()
		wg.Wait()
		ask(t.Context(), os.ErrClosed)
		client.Close()
		wg.Wait()
		if waited := time.Since(start); waited != 0 {
			t.Errorf("the calls lasted %v", waited)
		}
	})
}
