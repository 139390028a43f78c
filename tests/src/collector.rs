//! An OTLP collector on loopback that keeps what it gets, and misbehaves when told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use socket2::{Domain, Socket, Type};

/// What a collector does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// Nothing listens. Only a new collector can be so.
    Absent,
    /// It takes the request, and keeps it.
    Keeps,
    /// It takes the request, and only counts its spans.
    Counts,
    /// It never answers.
    Hangs,
    /// It closes the connection, as one that restarts does.
    HangsUp,
    /// It answers with this HTTP status.
    Answers(u16),
    /// It answers 429, and asks for a pause of this many seconds.
    AsksForPause(u16),
}

/// What a collector has seen.
#[derive(Default)]
pub struct Seen {
    /// Whether it took them or not.
    pub requests: usize,
    /// Of those that it took.
    pub span_count: usize,
    /// In order of arrival.
    pub spans: Vec<Span>,
    /// Those of the latest request.
    pub metrics: Vec<Metric>,
}

/// It holds its port even while it is absent, so that no other server gets its requests.
pub struct Collector {
    socket: Option<Socket>,
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    behaviour: Mutex<Behaviour>,
    seen: Mutex<Seen>,
}

impl Collector {
    /// A collector on a free port.
    pub fn new(behaviour: Behaviour) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        let mut collector = Self {
            address: socket
                .local_addr()?
                .as_socket()
                .ok_or(io::ErrorKind::AddrNotAvailable)?,
            socket: Some(socket),
            shared: Arc::new(Shared {
                behaviour: behaviour.into(),
                seen: Mutex::default(),
            }),
        };
        collector.behave(behaviour)?;
        Ok(collector)
    }

    /// Its address, for `otlp_endpoint`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Changes what it does with the next requests.
    pub fn behave(&mut self, behaviour: Behaviour) -> io::Result<()> {
        *lock(&self.shared.behaviour) = behaviour;
        if let Some(socket) = self.socket.take_if(|_| behaviour != Behaviour::Absent) {
            socket.listen(64)?;
            let (listener, shared) = (TcpListener::from(socket), self.shared.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let shared = shared.clone();
                    thread::spawn(move || shared.serve(stream));
                }
            });
        }
        Ok(())
    }

    /// What it has seen so far.
    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        lock(&self.shared.seen)
    }
}

impl Shared {
    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let (is_traces, body) = read_request(&mut stream)?;
            let behaviour = *lock(&self.behaviour);
            lock(&self.seen).requests += 1;
            let status = match behaviour {
                Behaviour::Absent | Behaviour::HangsUp => return Ok(()),
                Behaviour::Hangs => return io::copy(&mut stream, &mut io::sink()).map(drop),
                Behaviour::Answers(status) => status,
                Behaviour::AsksForPause(_) => 429,
                Behaviour::Keeps | Behaviour::Counts => {
                    self.take(is_traces, &body, behaviour == Behaviour::Keeps)?;
                    200
                }
            };
            let wish = match behaviour {
                Behaviour::AsksForPause(seconds) => format!("retry-after: {seconds}\r\n"),
                _ => String::new(),
            };
            let answer = format!("HTTP/1.1 {status} \r\n{wish}content-length: 0\r\n\r\n");
            stream.get_mut().write_all(answer.as_bytes())?;
        }
    }

    fn take(&self, is_traces: bool, body: &[u8], keeps: bool) -> io::Result<()> {
        let mut seen = lock(&self.seen);
        if is_traces {
            let resources = ExportTraceServiceRequest::decode(body)?
                .resource_spans
                .into_iter();
            for scope in resources.flat_map(|resource| resource.scope_spans) {
                seen.span_count += scope.spans.len();
                seen.spans.extend(scope.spans.into_iter().filter(|_| keeps));
            }
        } else {
            let resources = ExportMetricsServiceRequest::decode(body)?
                .resource_metrics
                .into_iter();
            let scopes = resources.flat_map(|resource| resource.scope_metrics);
            seen.metrics = scopes.flat_map(|scope| scope.metrics).collect();
        }
        Ok(())
    }
}

/// Whether it is for traces, and its body.
fn read_request(stream: &mut BufReader<TcpStream>) -> io::Result<(bool, Vec<u8>)> {
    let lines = stream.lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.ok_or(io::ErrorKind::UnexpectedEof)?];
    stream.read_exact(&mut body)?;
    Ok((head[0].contains("/v1/traces"), body))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
