package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"

	"github.com/ringlane/ringlane/transfer"
	"github.com/ringlane/ringlane/transport"
)

// A client makes one request at a time.
type client struct {
	engine *transfer.Engine
	peer   *transfer.Peer
}

func dial(ctx context.Context, engine *transfer.Engine, address string) (*client, error) {
	dialer := transport.Dialer{}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return open(ctx, engine, conn)
}

func open(ctx context.Context, engine *transfer.Engine, conn net.Conn) (*client, error) {
	peer, err := engine.Open(ctx, conn)
	return &client{engine, peer}, err
}

func (c *client) ask(ctx context.Context, r request) (transfer.Handle, error) {
	text, _ := json.Marshal(r) // a request always encodes
	err := c.peer.Notify(ctx, text)
	if err == nil {
		text, err = c.peer.Receive(ctx)
	}
	var a answer
	if err == nil {
		err = json.Unmarshal(text, &a)
	}
	if err == nil && a.Error != "" {
		err = errors.New(a.Error)
	}
	return a.Handle, err
}

// put writes a value from where it lies into the server's memory.
func (c *client) put(ctx context.Context, key string, value []byte) error {
	local, err := c.engine.Register(value, 0)
	if err != nil {
		return err
	}
	defer local.Close()
	remote, err := c.ask(ctx, request{Op: "put", Size: len(value)})
	if err == nil {
		err = c.peer.Write(ctx, local, remote, transfer.Range{Length: int64(len(value))})
	}
	if err == nil {
		_, err = c.ask(ctx, request{Op: "commit", Key: key})
	}
	return err
}

// get reads a value into a new region, which the caller closes.
func (c *client) get(ctx context.Context, key string) (*transfer.Region, error) {
	for {
		remote, err := c.ask(ctx, request{Op: "get", Key: key})
		if err != nil {
			return nil, err
		}
		local, err := c.engine.Alloc(int(remote.Size()), 0)
		if err != nil {
			return nil, err
		}
		if err = c.peer.Read(ctx, local, remote, transfer.Range{Length: remote.Size()}); err == nil {
			return local, nil
		}
		if local.Close(); !errors.Is(err, transfer.ErrStaleHandle) { // or else the value has just been replaced
			return nil, err
		}
	}
}
