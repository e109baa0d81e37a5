//go:build linux

package sa

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

// MaxRedirects is how many redirects one request follows.
const MaxRedirects = 8

const (
	defaultTimeout  = 2 * time.Second
	defaultAttempts = 4
)

var (
	// ErrTooManyRedirects reports a request that was still being redirected
	// after [MaxRedirects] hops.
	ErrTooManyRedirects = errors.New("too many redirects; the administrators point at each other")

	// ErrNoAdministrator reports a port that knows of no subnet administrator.
	ErrNoAdministrator = errors.New("no subnet administrator")
)

// Transport carries whole messages, reassembled where they span datagrams. A
// [Client] calls one method at a time, except for Close.
type Transport interface {
	// Administrator returns where requests go before any redirect.
	Administrator() (Endpoint, error)
	// Send sends a request whose response is wanted within timeout.
	Send(to Endpoint, message []byte, timeout time.Duration) error
	// Receive returns the next message, or an error once ctx is done.
	Receive(ctx context.Context) ([]byte, error)
	// Close ends a Receive in progress and releases the transport.
	Close() error
}

// Config adjusts a [Client]. The zero value suits most subnets.
type Config struct {
	// Timeout is the wait for each response. Zero means 2 seconds.
	Timeout time.Duration
	// Attempts is how often a request is sent to an administrator that is
	// silent or busy. Zero means 4.
	Attempts int
	// Administrator, if not zero, is asked in place of the port's subnet manager.
	Administrator Endpoint
	// GIDIndex chooses the source GID towards endpoints that have a GID.
	GIDIndex uint8
}

// Client asks a subnet administrator.
type Client struct {
	transport Transport
	config    Config
	closed    atomic.Bool

	turn        chan struct{} // held for the length of a request; guards the rest
	transaction uint32
	redirected  Endpoint // where the last redirect led, if it still answers
}

// NewClient returns a client that owns t. Most programs call [Open] instead.
func NewClient(t Transport, config Config) (*Client, error) {
	if config.Timeout < 0 || config.Attempts < 0 {
		return nil, fmt.Errorf("sa: Timeout %v and Attempts %d may not be negative: %w", config.Timeout, config.Attempts, ErrRange)
	}
	if err := config.Administrator.check(); err != nil {
		return nil, err
	}
	config.Timeout = cmp.Or(config.Timeout, defaultTimeout)
	config.Attempts = cmp.Or(config.Attempts, defaultAttempts)
	return &Client{transport: t, config: config, turn: make(chan struct{}, 1)}, nil
}

// Close releases the client. Requests in progress fail with [os.ErrClosed].
func (c *Client) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return c.transport.Close()
}

// ClassPortInfo returns the administrator's capabilities.
func (c *Client) ClassPortInfo(ctx context.Context) (ClassPortInfo, error) {
	var info ClassPortInfo
	response, err := c.Do(ctx, Message{Method: MethodGet, Attribute: AttrClassPortInfo})
	if err != nil {
		return info, err
	}
	err = info.UnmarshalBinary(response.Data)
	return info, err
}

// Path returns one path that equals query in the fields of mask. If there is
// none, the error matches [StatusNoRecords].
func (c *Client) Path(ctx context.Context, query PathRecord, mask PathMask) (PathRecord, error) {
	var path PathRecord
	response, err := c.askPaths(ctx, MethodGet, query, mask)
	if err != nil {
		return path, err
	}
	err = path.UnmarshalBinary(response.Data)
	return path, err
}

// Paths returns every path that equals query in the fields of mask, which may
// be none. Strict administrators want a source and PathNumPaths among them.
func (c *Client) Paths(ctx context.Context, query PathRecord, mask PathMask) ([]PathRecord, error) {
	response, err := c.askPaths(ctx, MethodGetTable, query, mask)
	if errors.Is(err, StatusNoRecords) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	records, err := response.Records()
	if err != nil {
		return nil, err
	}
	var paths []PathRecord
	for _, record := range records {
		var path PathRecord
		if err := path.UnmarshalBinary(record); err != nil {
			return nil, err
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func (c *Client) askPaths(ctx context.Context, method Method, query PathRecord, mask PathMask) (Message, error) {
	data, err := query.MarshalBinary()
	if err != nil {
		return Message{}, err
	}
	return c.Do(ctx, Message{Method: method, Attribute: AttrPathRecord, Mask: uint64(mask), Data: data})
}

// Do sends any request and returns its response. It chooses the transaction id,
// repeats the request while the administrator is silent or busy, and follows
// redirects. A response that reports failure gives an error that wraps its
// [Status]; silence gives one that wraps [os.ErrDeadlineExceeded].
func (c *Client) Do(ctx context.Context, request Message) (Message, error) {
	response, err := c.do(ctx, request)
	if err != nil {
		if c.closed.Load() {
			err = os.ErrClosed
		}
		return Message{}, fmt.Errorf("sa: %v %v: %w", request.Method, request.Attribute, err)
	}
	return response, nil
}

func (c *Client) do(ctx context.Context, request Message) (Message, error) {
	if request.Method&responseBit != 0 {
		return Message{}, fmt.Errorf("a response cannot be sent as a request: %w", os.ErrInvalid)
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return Message{}, ctx.Err()
	}
	if last := c.redirected; last != (Endpoint{}) {
		c.redirected = Endpoint{}
		// Silence may mean that the administrator has moved again.
		if response, err := c.follow(ctx, last, request, true); !errors.Is(err, os.ErrDeadlineExceeded) {
			return response, err
		}
	}
	to := c.config.Administrator
	if to == (Endpoint{}) {
		var err error
		if to, err = c.transport.Administrator(); err != nil {
			return Message{}, err
		}
	}
	return c.follow(ctx, to, request, false)
}

// follow asks to, and then whichever endpoints the responses name.
func (c *Client) follow(ctx context.Context, to Endpoint, request Message, redirected bool) (Message, error) {
	for range MaxRedirects + 1 {
		response, err := c.ask(ctx, to, request)
		if err != nil {
			return Message{}, fmt.Errorf("at %v: %w", to, err)
		}
		if response.Status&StatusRedirect == 0 {
			if redirected {
				c.redirected = to
			}
			if response.Status != 0 {
				return Message{}, response.Status
			}
			return response, nil
		}
		if to, err = redirectTarget(to, response); err != nil {
			return Message{}, err
		}
		redirected = true
	}
	return Message{}, ErrTooManyRedirects
}

func redirectTarget(from Endpoint, response Message) (Endpoint, error) {
	var info ClassPortInfo
	if err := info.UnmarshalBinary(response.Data); err != nil {
		return Endpoint{}, err
	}
	to := info.Redirect
	// Where LIDs are in use, a GID alone would have to be looked up at the very
	// administrator that is being sought.
	if to.QPN == 0 || to.LID == 0 && (from.LID != 0 || to.GID == verbs.GID{}) {
		return Endpoint{}, fmt.Errorf("%w: %v redirects to %v, which cannot be addressed", ErrMalformed, from, to)
	}
	return to, nil
}

// ask repeats a request to one endpoint until it has a response that is not "busy".
func (c *Client) ask(ctx context.Context, to Endpoint, request Message) (Message, error) {
	first := c.transaction + 1
	var err error
	for range c.config.Attempts {
		if err := ctx.Err(); err != nil {
			return Message{}, err
		}
		// The kernel refuses an id that is still outstanding, so each attempt has its own.
		c.transaction++
		request.TransactionID = uint64(c.transaction)
		var response Message
		response, err = c.attempt(ctx, to, request, first)
		if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, StatusBusy) {
			return response, err
		}
	}
	return Message{}, fmt.Errorf("gave up after %d attempts of %v (check the subnet manager with sminfo): %w",
		c.config.Attempts, c.config.Timeout, err)
}

// attempt sends request once and takes a response to any attempt since first.
// After "busy" it sits out the timeout, which spaces the attempts.
func (c *Client) attempt(ctx context.Context, to Endpoint, request Message, first uint32) (Message, error) {
	wire, err := request.MarshalBinary()
	if err != nil {
		return Message{}, err
	}
	if err := c.transport.Send(to, wire, c.config.Timeout); err != nil {
		return Message{}, err
	}
	limited, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	failure := os.ErrDeadlineExceeded
	for limited.Err() == nil {
		wire, err := c.transport.Receive(limited)
		if err != nil && limited.Err() == nil {
			return Message{}, err
		}
		var response Message
		// The upper half of a transaction id belongs to the kernel.
		if err != nil || response.UnmarshalBinary(wire) != nil || uint32(response.TransactionID)-first > c.transaction-first {
			continue
		}
		switch {
		case response.Method&responseBit == 0:
		case response.Status&StatusBusy != 0:
			failure = StatusBusy
		case response.Status == 0 && !response.answers(request):
			return Message{}, fmt.Errorf("%w: the response is %v %v", ErrMalformed, response.Method, response.Attribute)
		default:
			return response, nil
		}
	}
	return Message{}, cmp.Or(ctx.Err(), failure)
}

// answers reports whether m has the method and attribute that request calls for.
func (m Message) answers(request Message) bool {
	want := request.Attribute
	switch {
	case request.Method == MethodGetTraceTable:
		want = AttrTraceRecord
	case request.Method == MethodGetMulti && want == AttrMultiPathRecord:
		want = AttrPathRecord
	}
	return m.Method == request.Method.Response() && m.Attribute == want
}
