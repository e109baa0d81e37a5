//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/transfer"
)

// The read and write tests use one connection, and take -conns as the number of blocks in flight.
// As in UCX's and perftest's benchmarks, every block has the same two buffers.

// mostBatches is how many batches share the blocks in flight.
const mostBatches = 4

// regionServer offers one block, and then leaves its engine to serve it.
func regionServer(v *service, conn net.Conn) error {
	engine, err := transfer.NewEngine(nil)
	if err != nil {
		return err
	}
	defer engine.Close()
	region, err := engine.Alloc(v.Size, transfer.RemoteRead|transfer.RemoteWrite)
	if err != nil {
		return err
	}
	peer, err := engine.Open(v.ctx, conn)
	if err == nil {
		err = peer.Notify(v.ctx, region.Handle())
	}
	if err == nil {
		_, err = peer.Receive(v.ctx)
	}
	if err == io.EOF {
		return nil
	}
	return err
}

func regionClient(t *trial) error {
	conn, err := t.dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	engine, err := transfer.NewEngine(nil)
	if err != nil {
		return err
	}
	defer engine.Close()
	local, err := engine.Alloc(t.Size, transfer.RemoteRead|transfer.RemoteWrite)
	if err != nil {
		return err
	}
	peer, err := engine.Open(t.ctx, conn)
	if err != nil {
		return err
	}
	remote, err := peer.Receive(t.ctx)
	if err != nil {
		return err
	}

	block, want := transfer.Range{Length: int64(t.Size)}, payload(t.Size)
	roundTrip := func() error {
		copy(local.Bytes(), want)
		if err := peer.Write(t.ctx, local, remote, block); err != nil {
			return err
		}
		clear(local.Bytes())
		return cmp.Or(peer.Read(t.ctx, local, remote, block), compare(want, local.Bytes()))
	}
	work := func(w *worker) error { return moveBlocks(t, w, peer, local, remote) }
	if err := cmp.Or(roundTrip(), t.warmUp(1, work)); err != nil {
		return err
	}
	before := peer.Stats().Streamed
	if err := cmp.Or(t.measure(1, work), compare(want, local.Bytes())); err != nil {
		return err
	}
	if t.sample.Bytes = t.sample.Ops * float64(t.Size); (t.Link == "shm" || t.Link == "rdma") && peer.Stats().Streamed > before {
		return unavailable{errors.Join(fmt.Errorf("the blocks went through the stream, not directly over %s", t.Link), peer.Fallback())}
	}
	if t.Link == autoLink {
		t.sample.Via = peer.Link().String()
	}
	return nil
}

// moveBlocks keeps the trial's number of blocks in flight until the phase ends.
func moveBlocks(t *trial, w *worker, peer *transfer.Peer, local *transfer.Region, remote transfer.Handle) error {
	call, start := peer.Read, peer.StartRead
	if t.Test == "write" {
		call, start = peer.Write, peer.StartWrite
	}
	block := []transfer.Range{{Length: int64(t.Size)}}
	if t.Conns == 1 {
		return w.repeat(func() error { return call(t.ctx, local, remote, block...) })
	}
	batches := make([]transfer.Batch, min(t.Conns, mostBatches))
	for i := range batches {
		b := &batches[i]
		b.Local, b.Remote, b.Ranges = local, remote, slices.Repeat(block, (t.Conns+i)/len(batches))
		if err := start(t.ctx, b); err != nil {
			return err
		}
	}
	for more := true; more; {
		more = !w.stop.Load()
		for i := range batches {
			b := &batches[i]
			err := b.Wait(t.ctx)
			if w.ops += int64(len(b.Ranges)); err == nil && more {
				err = start(t.ctx, b)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// plainCopy is the limit on one host: one core copies a block between two regions of its own.
// It uses the routine that transfer does, since from 1 MiB up the built-in copy is an easier mark.
var plainCopy = driver{
	client: func(t *trial) error {
		engine, err := transfer.NewEngine(nil)
		if err != nil {
			return err
		}
		defer engine.Close()
		from, err1 := engine.Alloc(t.Size, transfer.RemoteRead)
		to, err2 := engine.Alloc(t.Size, transfer.RemoteRead)
		if err := cmp.Or(err1, err2); err != nil {
			return err
		}
		source, target := fill(from.Bytes(), 0), to.Bytes()
		work := func(w *worker) error { return w.repeat(func() error { side.Copy(target, source); return nil }) }
		err = cmp.Or(t.warmUp(1, work), t.measure(1, work))
		t.sample.Bytes = t.sample.Ops * float64(t.Size)
		return err
	},
	server: func(v *service) error {
		v.ready <- "none"
		<-v.ctx.Done()
		return nil
	},
}

// bareTCP is the limit on tcp: the bulk test on one connection of package net.
var bareTCP = driver{
	client: func(t *trial) error {
		t.Link, t.Conns = "net-tcp", 1
		return floodClient(t)
	},
	server: func(v *service) error {
		v.Link, v.Conns = "net-tcp", 1
		return streamServer(sink)(v)
	},
}
