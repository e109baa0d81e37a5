package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"sync"

	"github.com/ringlane/ringlane/transfer"
	"github.com/ringlane/ringlane/transport"
)

const maxValue = 1 << 30

// A store trusts its clients: the handle that lets one read a value also lets it write there.
type store struct {
	engine *transfer.Engine
	values sync.Map // key to *transfer.Region
	stop   func()
}

func serve(ctx context.Context, address string, ready func(net.Addr)) error {
	engine, err := transfer.NewEngine(nil)
	if err != nil {
		return err
	}
	defer engine.Close()
	l, err := transport.Listen("tcp", address)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(ctx, func() { l.Close() })
	ready(l.Addr())
	for s := (&store{engine: engine, stop: stop}); ; {
		conn, err := l.Accept()
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		go s.serve(ctx, conn)
	}
}

// serve answers one client until it leaves.
func (s *store) serve(ctx context.Context, conn net.Conn) {
	peer, err := s.engine.Open(ctx, conn)
	if err != nil {
		return
	}
	defer peer.Close()
	var draft *transfer.Region // what the client is writing
	defer func() { discard(draft) }()
	for {
		var r request
		text, err := peer.Receive(ctx)
		if err != nil || json.Unmarshal(text, &r) != nil {
			return
		}
		var a answer
		switch value, found := s.values.Load(r.Key); {
		case r.Op == "get" && found:
			a.Handle = value.(*transfer.Region).Handle()
		case r.Op == "get":
			a.Error = fmt.Sprintf("no value for %.100q", r.Key)
		case r.Op == "put" && r.Size <= maxValue:
			discard(draft)
			if draft, err = s.engine.Alloc(r.Size, transfer.RemoteRead|transfer.RemoteWrite); err != nil {
				a.Error = err.Error()
			} else {
				a.Handle = draft.Handle()
			}
		case r.Op == "commit" && draft != nil:
			if old, replaced := s.values.Swap(r.Key, draft); replaced {
				discard(old.(*transfer.Region)) // its readers get ErrStaleHandle
			}
			draft = nil
		case r.Op == "stop":
			defer s.stop()
		default:
			a.Error = "bad request (a value has up to 1 GiB, and is put before it is committed)"
		}
		text, _ = json.Marshal(a) // an answer always encodes
		if peer.Notify(ctx, text) != nil || r.Op == "stop" {
			return
		}
	}
}

func discard(r *transfer.Region) {
	if r != nil {
		r.Close()
	}
}
