//! An OTLP collector on loopback that keeps what it gets, and misbehaves when told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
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
    /// It does that once, and then keeps what comes.
    AsksOnce(u16),
    /// It refuses metrics from before this Unix time, as a store does with those outside its window.
    KeepsSince(u64),
    /// It has no use for metrics, and its refusal repeats the request's head.
    TakesOnlyTraces,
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
    /// Those of every request, in order.
    pub metric_history: Vec<Vec<Metric>>,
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
            let (head, body) = read_request(&mut stream)?;
            let (is_traces, mut reason) = (head.contains("/v1/traces"), String::new());
            let behaviour = *lock(&self.behaviour);
            lock(&self.seen).requests += 1;
            let status = match behaviour {
                Behaviour::Absent | Behaviour::HangsUp => return Ok(()),
                Behaviour::Hangs => return io::copy(&mut stream, &mut io::sink()).map(drop),
                Behaviour::Answers(status) => status,
                Behaviour::AsksForPause(_) => 429,
                Behaviour::AsksOnce(_) => {
                    *lock(&self.behaviour) = Behaviour::Keeps;
                    429
                }
                Behaviour::KeepsSince(time) if !is_traces && unix_time(&body)? < time => {
                    reason = "the sample is too old".to_owned();
                    400
                }
                Behaviour::TakesOnlyTraces if !is_traces => {
                    reason = format!("no such route: {head}");
                    404
                }
                _ => {
                    self.take(is_traces, &body, behaviour != Behaviour::Counts)?;
                    200
                }
            };
            let wish = match behaviour {
                Behaviour::AsksForPause(seconds) | Behaviour::AsksOnce(seconds) => {
                    format!("retry-after: {seconds}\r\n")
                }
                _ => String::new(),
            };
            let length = reason.len();
            let answer =
                format!("HTTP/1.1 {status} \r\n{wish}content-length: {length}\r\n\r\n{reason}");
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
            let metrics = metrics(body)?;
            seen.metric_history.extend(keeps.then(|| metrics.clone()));
            seen.metrics = metrics;
        }
        Ok(())
    }
}

fn metrics(body: &[u8]) -> io::Result<Vec<Metric>> {
    let resources = ExportMetricsServiceRequest::decode(body)?.resource_metrics;
    let scopes = resources
        .into_iter()
        .flat_map(|resource| resource.scope_metrics);
    Ok(scopes.flat_map(|scope| scope.metrics).collect())
}

fn unix_time(body: &[u8]) -> io::Result<u64> {
    let time = metrics(body)?
        .into_iter()
        .find_map(|metric| match metric.data? {
            Data::Gauge(gauge) => Some(gauge.data_points.first()?.time_unix_nano),
            _ => None,
        });
    Ok(time.unwrap_or(0) / 1_000_000_000)
}

/// Its head and its body.
fn read_request(stream: &mut BufReader<TcpStream>) -> io::Result<(String, Vec<u8>)> {
    let lines = stream.lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.ok_or(io::ErrorKind::UnexpectedEof)?];
    stream.read_exact(&mut body)?;
    Ok((head.join("\n"), body))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
